"""The ground on which all else stands: batches, outputs, errors, files, and handling a model safely."""
