"""These are the things that are done with a trained model, such as filtering, rescoring and generating."""
