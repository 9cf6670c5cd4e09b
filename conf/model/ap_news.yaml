# The paper's model for AP News.
order: 6
features: 100
hidden: 60
direct: true
dropout: 0.0
