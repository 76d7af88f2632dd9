"""The cases for the bugs of vLLM's own tracker."""

from scripts.benchmarks.public_bugs.upstream import around_the_model, gpu_runner, in_the_model

CASES = around_the_model.CASES | in_the_model.CASES | gpu_runner.CASES
