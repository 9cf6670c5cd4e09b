# The paper's MLP5.
order: 5
features: 30
hidden: 50
direct: true
dropout: 0.0
