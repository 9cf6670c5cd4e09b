# The paper's MLP9, its best on Brown.
order: 5
features: 30
hidden: 100
direct: false
dropout: 0.0
