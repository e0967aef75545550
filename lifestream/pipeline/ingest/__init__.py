"""Files and arrays become shards, with every row counted once."""
