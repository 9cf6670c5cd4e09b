# The paper's MLP3: no hidden layer.
order: 5
features: 60
hidden: 0
direct: true
dropout: 0.0
