"""From rows as they are read to the features whose moments a model knows: see `FeatureMap`."""
