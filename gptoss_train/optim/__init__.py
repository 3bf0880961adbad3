"""AdamW and Muon on a rank's flat tensors, and the learning rate, decay and state of each parameter."""
