"""To be deleted."""

from volnet.volumes.labels import LabelOptions

from . import options

meaning = options.together(*(options._from_declaration(*each) for each in LabelOptions.declared().items()))
