"""How a change to the rules is screened, tried and confirmed."""
