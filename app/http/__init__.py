"""What every route shares: errors, paging and forms."""
