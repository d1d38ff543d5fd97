"""The `potluck` command. `commands` declares it; the modules beside that do the longer jobs."""
