def interpolate():
    raise NotImplementedError


bind = interpolate
