name: Release

on:
  push:
    tags: ["v[0-9]+.[0-9]+.[0-9]+"]

permissions:
  contents: read

# Uploads write to the same hub branch, so they take turns.
concurrency:
  group: release

jobs:
  ci:
    uses: ./.github/workflows/ci.yml

  publish:
    name: Build and upload
    needs: ci
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1
        with:
          persist-credentials: false
      - name: Check the tag and the repository name
        run: python3 tools/check_release.py "$GITHUB_REF_NAME"
      - name: Make room for the ROCm, CUDA and CPU builds of torch
        if: runner.environment == 'github-hosted'
        run: |
          sudo rm -rf /opt/hostedtoolcache /usr/local/.ghcup /usr/local/lib/android /usr/share/dotnet /usr/share/swift
          df -h /
      - uses: DeterminateSystems/nix-installer-action@ef8a148080ab6020fd15196c2084a2eea5ff2d25
      - uses: cachix/cachix-action@5f2d7c5294214f71b873db4b969586b980625e71
        with:
          name: huggingface
      - run: nix run -L --no-update-lock-file .#build-and-upload
        env:
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
