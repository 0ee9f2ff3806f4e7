"""Pure rules about observations: their shape as pictures, their stacks and their episodes."""
