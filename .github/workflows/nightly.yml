# What runs is in nightly.toml, and how is in the Makefile. This file only spreads it over machines.
name: Nightly

on:
  schedule:
    - cron: "17 1 * * *"
  workflow_dispatch:
    inputs:
      accept:
        description: Make this run the baseline even if it has regressions
        type: boolean
        default: false

permissions:
  contents: read

concurrency:
  group: nightly

jobs:
  # Shards that start on different days must still agree on the seed.
  seed:
    runs-on: ubuntu-latest
    outputs:
      seed: ${{ steps.date.outputs.seed }}
    steps:
      - id: date
        run: echo "seed=$(date -u +%Y%m%d)" >> "$GITHUB_OUTPUT"

  # No job waits for this one, so a failure fails the run and the matrix still finishes.
  old-cpu:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: constraints.txt
      - run: make test-old-cpu

  sweeps:
    runs-on: ubuntu-latest
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix:
        target: [stablehlo, onnx]
        shard: [1, 2]
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: make nightly-sweeps TARGET=${{ matrix.target }} SHARD=${{ matrix.shard }}/2
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with:
          name: sweeps-${{ matrix.target }}-${{ matrix.shard }}
          path: out/nightly-sweeps
          overwrite: true

  shard:
    needs: seed
    runs-on: ubuntu-latest
    timeout-minutes: 300
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11", "3.12", "3.13"]
        torch: ["2.13", newest]
        target: [stablehlo, onnx, linalg, tosa, tpu-top]
        shard: [1, 2]
    env:
      TORCH: ${{ matrix.torch == 'newest' && 'torch' || format('torch=={0}.*', matrix.torch) }}
      TARGETS: ${{ matrix.target }}
      SHARD: ${{ matrix.shard }}/2
      SEED: ${{ needs.seed.outputs.seed }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        if: matrix.target == 'tpu-top'
        with:
          python-version: "3.10"
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
          cache: pip
          cache-dependency-path: constraints.txt
      - if: matrix.target == 'tpu-top' || matrix.target == 'tosa'
        run: make toolchains TOOLCHAINS=${{ matrix.target == 'tosa' && 'tosa' || 'tpu' }}
      # The merge judges the results. A shard that wrote no report fails at the upload.
      - run: make nightly-matrix
        continue-on-error: true
      - uses: actions/upload-artifact@v4
        with:
          name: shard-${{ matrix.python }}-${{ matrix.torch }}-${{ matrix.target }}-${{ matrix.shard }}
          path: |
            out/nightly/report.json
            out/nightly/failures
          if-no-files-found: error
          overwrite: true
          retention-days: 3

  report:
    needs: shard
    if: ${{ !cancelled() }}
    runs-on: ubuntu-latest
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11", "3.12", "3.13"]
        torch: ["2.13", newest]
    env:
      NAME: ${{ matrix.python }}-${{ matrix.torch }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
          cache: pip
          cache-dependency-path: constraints.txt
      - uses: actions/download-artifact@v5
        with:
          pattern: shard-${{ env.NAME }}-*
          path: out/shards
      - id: baseline
        uses: actions/cache/restore@v4
        with:
          path: out/baseline.json
          key: baseline-${{ env.NAME }}-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: baseline-${{ env.NAME }}-
      - id: merge
        run: make nightly-merge SHARDS='out/shards/*'
        env:
          BASELINE: ${{ steps.baseline.outputs.cache-matched-key && 'out/baseline.json' || '' }}
      - id: summary
        if: ${{ !cancelled() && hashFiles('out/nightly/report.json') }}
        run: |
          cat out/nightly/summary.md >> "$GITHUB_STEP_SUMMARY"
          cp out/nightly/report.json out/baseline.json
          echo "exit_code=$(jq .exit_code out/nightly/report.json)" >> "$GITHUB_OUTPUT"
      - if: ${{ !cancelled() && hashFiles('out/nightly/report.json') }}
        uses: actions/upload-artifact@v4
        with:
          name: report-${{ env.NAME }}
          path: out/nightly
          overwrite: true
      # A failure keeps failing the run, the very first run too, until it is fixed, listed as expected, or
      # accepted. Only findings (exit code 1) can be accepted, and not a run in which a job could not run.
      - if: >-
          ${{ !cancelled() && steps.summary.outcome == 'success'
          && (steps.merge.outcome == 'success' || (inputs.accept && steps.summary.outputs.exit_code == '1')) }}
        uses: actions/cache/save@v4
        with:
          path: out/baseline.json
          key: ${{ steps.baseline.outputs.cache-primary-key }}
