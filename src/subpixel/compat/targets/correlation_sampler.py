"""The package ``spatial_correlation_sampler``, where it is not installed."""

from subpixel.compat.extensions.correlation_sampler import SpatialCorrelationSampler
from subpixel.compat.hooks.stand_ins import by_name
from subpixel.compat.operators.motion import spatial_correlation_sample

FUNCTIONS = by_name(spatial_correlation_sample)
EXTRAS = by_name(SpatialCorrelationSampler)
