"""What commands exist, and the parameters that they take."""
