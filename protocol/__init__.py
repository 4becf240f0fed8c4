"""What two of covey's packages must agree on."""
