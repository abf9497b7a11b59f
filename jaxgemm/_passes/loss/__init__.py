"""An output layer and its loss: found by structure, and then computed without keeping the logits."""
