"""Detection of bots, crawlers and shilling rings among a log's accounts: one file a detector."""
