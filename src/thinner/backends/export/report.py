from thinner.backends.export.verb import Exported as Exported
