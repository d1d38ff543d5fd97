"""What federating is measured against: each site alone, and all data in one place."""
