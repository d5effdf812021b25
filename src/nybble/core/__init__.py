"""The records that the other packages share."""
