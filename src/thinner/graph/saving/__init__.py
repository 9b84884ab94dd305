"""Saving and loading models as folders of data, with no pickle. `store` has the two verbs."""
