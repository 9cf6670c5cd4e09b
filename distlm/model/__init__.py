"""The network is made of word features, an encoder and an output layer, which `network` puts together."""
