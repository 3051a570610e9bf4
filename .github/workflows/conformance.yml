name: conformance

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  actions: read # to fetch the baseline
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  suite:
    strategy:
      fail-fast: false
      matrix:
        # The GPU job needs the repository variable GPU_RUNNER. It is left out for forks, but a pull request can edit
        # this condition: only the repository's approval settings keep a fork's code off the runner.
        device: ${{ fromJSON(vars.GPU_RUNNER && !github.event.pull_request.head.repo.fork && '["cpu", "cuda"]' || '["cpu"]') }}
    runs-on: ${{ matrix.device == 'cuda' && vars.GPU_RUNNER || 'ubuntu-latest' }}
    timeout-minutes: 180
    env:
      DEVICE: ${{ matrix.device }}
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false

      - uses: actions/setup-python@v7
        if: matrix.device == 'cpu'
        with:
          python-version-file: .python-version

      - name: Install
        run: |
          # A GPU runner brings the torch and Triton that suit its driver.
          python3 -m venv --clear --system-site-packages "$RUNNER_TEMP/venv"
          . "$RUNNER_TEMP/venv/bin/activate"
          if [ "$DEVICE" = cpu ]; then
            pip install torch --index-url https://download.pytorch.org/whl/cpu
            pip install '.[triton]'
          else
            pip install .
          fi
          echo "$RUNNER_TEMP/venv/bin" >> "$GITHUB_PATH"

      - name: Run the suite
        run: kernelproof run --device "$DEVICE" --level ci --report report

      - uses: actions/upload-artifact@v7
        if: always()
        with:
          name: report-${{ matrix.device }}
          path: report
          overwrite: true

      # Only for pull requests: a regression that was merged on purpose must become the next baseline.
      - name: Find the newest passing report of the base branch
        id: baseline
        if: ${{ !cancelled() && github.event_name == 'pull_request' }}
        uses: actions/github-script@v9
        with:
          result-encoding: string
          script: |
            const { data: { workflow_runs: runs } } = await github.rest.actions.listWorkflowRuns({
              ...context.repo, workflow_id: 'conformance.yml', event: 'push', status: 'success',
              branch: context.payload.pull_request.base.ref, per_page: 10,
            });
            for (const run of runs) {
              const { data: { artifacts } } = await github.rest.actions.listWorkflowRunArtifacts({
                ...context.repo, run_id: run.id, name: `report-${process.env.DEVICE}`,
              });
              if (artifacts.some((artifact) => !artifact.expired)) return run.id;
            }
            await core.summary.addRaw('kernelproof: there is no baseline, so nothing was compared.').write();
            return '';

      - uses: actions/download-artifact@v8
        if: ${{ !cancelled() && steps.baseline.outputs.result }}
        with:
          name: report-${{ matrix.device }}
          path: baseline
          run-id: ${{ steps.baseline.outputs.result }}
          github-token: ${{ github.token }}

      - name: Compare with the baseline
        if: ${{ !cancelled() && steps.baseline.outputs.result }}
        shell: bash # named, so that it runs with pipefail
        run: kernelproof compare baseline/report.json report/report.json --markdown | tee -a "$GITHUB_STEP_SUMMARY"
