"""The mesh: who owns what (`layout`), and how workers exchange tensors (`mesh`)."""
