"""What every other package uses: batches, outputs, errors, files, timing and processes."""
