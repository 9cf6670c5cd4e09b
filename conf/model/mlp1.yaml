# The paper's MLP1.
order: 5
features: 60
hidden: 50
direct: true
dropout: 0.0
