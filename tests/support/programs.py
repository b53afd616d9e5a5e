"""Watch the programs that run."""

from subpixel.cpu import program as cpu
from subpixel.gpu import program as gpu


def watch(observe, set_attribute=setattr):
    """Call ``observe(program, step)`` whenever a pass runs on the CPU or the GPU kernels."""

    def watched(run):
        def run_watched(program, *arguments):
            if program.step and any(program.step.wanted):
                observe(program, program.step)
            run(program, *arguments)

        return run_watched

    for kind in cpu.Program, gpu.Program:
        set_attribute(kind, "run", watched(kind.run))
