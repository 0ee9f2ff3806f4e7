"""The tensors of a reference: their record, their rows, building and display."""
