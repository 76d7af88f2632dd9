"""What the bed has in place of Habana's driver, compiler and collectives."""
