"""What a command found, as one `Report`; the rule for its verdict; and the summing up of traces."""
