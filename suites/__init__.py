"""The conformance tests. Each yields cases for a clause of docs/contract.md, for every operator and dtype."""
