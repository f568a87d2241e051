"""What the controller, the nodes and the workers send each other."""
