def resize():
    raise NotImplementedError


bind = resize
