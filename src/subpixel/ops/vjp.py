def vjp():
    raise NotImplementedError
