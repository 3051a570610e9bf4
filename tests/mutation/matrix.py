"""Prints which clauses kill each mutant: `python -m mutation.matrix`, with tests/ on the path."""

import argparse
import math
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from kernelproof.execution.probing import probe_restrictions
from kernelproof.execution.sandbox import Sandbox
from kernelproof.runner.check_runner import CheckRunner
from kernelproof.runner.checks import collect_check_instances
from kernelproof.settings import read_settings
from mutation.catalogue import MUTANTS
from mutation.mutator import apply_mutation
from mutation.variants import VARIANTS, applies_to_variant, write_variant


def find_killing_clauses(mutant, level, seed=None, max_clauses=math.inf, variant=None):
    """Returns the clauses that `mutant` violates under the default profile, found by the tests of its marker.

    `variant` names a restricted interface that wraps the mutated function.
    """
    clauses = set()
    with tempfile.TemporaryDirectory() as directory:
        path = apply_mutation(mutant, directory)
        path = write_variant(variant, path) if variant else path
        options = {"impl": str(path), "op": [mutant.operator], "level": level, "seed": seed}
        settings = read_settings(device="cpu", profile="standard", **options)
        with closing(Sandbox(settings)) as sandbox:
            info = probe_restrictions(sandbox, settings, skip_launches=True)
            sandbox.stop_process()
            runner = CheckRunner(sandbox, settings)
            instances = collect_check_instances(settings, info.platform, info.restrictions)
            # The large cases run last, since smaller ones kill most mutants.
            for instance in sorted(instances, key=lambda instance: instance.check.high_interpreter_cost):
                clause = instance.check.clauses[0]
                if clause.marker in mutant.marker and clause not in clauses and len(clauses) < max_clauses:
                    all_failures = (execution.result.failures for execution in runner.iterate_executions(instance))
                    clauses |= {failure.clause or clause for failure in next(filter(None, all_failures), [])}
    return sorted(clauses)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="substrings of the mutants' names (default: all)")
    parser.add_argument("--batch", type=int, action="append")
    parser.add_argument("--seed", type=int)
    parser.add_argument("--first", action="store_true", help="stop at the first clause that kills a mutant")
    parser.add_argument("--variant", choices=VARIANTS, help="wrap the cross entropy mutants in a restricted interface")
    options = parser.parse_args()
    mutants = [mutant for mutant in MUTANTS if any(name in mutant.name for name in options.names or [""])]
    mutants = [mutant for mutant in mutants if mutant.batch in (options.batch or [mutant.batch])]
    if options.variant:
        mutants = [mutant for mutant in mutants if applies_to_variant(mutant, options.variant)]

    def run_levels(mutant):
        smoke = find_killing_clauses(mutant, "smoke", options.seed, 1, options.variant)
        ci = find_killing_clauses(mutant, "ci", options.seed, 1 if options.first else math.inf, options.variant)
        return smoke, ci

    results, name_width = [], max(len(mutant.name) for mutant in mutants)
    print(f"{'mutant':{name_width}}  {'operator':20}  batch  smoke  clauses at ci")
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        for mutant, (smoke, ci) in zip(mutants, pool.map(run_levels, mutants), strict=True):
            results.append((smoke, ci))
            clauses = " ".join(str(clause.value) for clause in ci) or "SURVIVED"
            cells = f"{mutant.operator:20}  {mutant.batch:5}  {'yes' if smoke else 'no':5}  {clauses}"
            print(f"{mutant.name:{name_width}}  {cells}", flush=True)
    smoke_kill_count, ci_kill_count = (sum(map(bool, column)) for column in zip(*results, strict=True))
    print(f"\nof {len(mutants)} mutants, ci kills {ci_kill_count} and smoke {smoke_kill_count}")
    return ci_kill_count < len(mutants)


if __name__ == "__main__":
    raise SystemExit(main())
