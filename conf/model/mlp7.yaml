# The paper's MLP7: two words of context.
order: 3
features: 30
hidden: 50
direct: true
dropout: 0.0
