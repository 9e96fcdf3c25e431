"""Files to rows, rows to records, records to tokens; steps and micro-batches."""
