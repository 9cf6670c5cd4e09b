name: sampled
