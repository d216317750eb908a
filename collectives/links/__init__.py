"""How two tasks reach each other, and turn a connection into a lane."""
