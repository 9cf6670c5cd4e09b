"""This package loads trained models of any family, and scores text with them.

`loading` opens a model. A `scorer` turns text into ids, and the `predictors` take those through the model by
its family's quickest way. `interface` and `states` present that as KenLM's calls.
"""
