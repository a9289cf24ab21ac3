"""From a user's model to the IR: model files, capture and lowering."""
