"""A federated computation as a dataflow graph that knows nothing of TFF."""
