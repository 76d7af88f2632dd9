def mark_step():
    """Acts only in lazy mode."""
