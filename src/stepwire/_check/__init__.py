"""The conformance kit behind `stepwire check`. See docs/envs/check.md.

`rules.py` lists the rules, and `verdicts.py` says what each one asks of a client.

A real server does not enforce `bounds`, but that rule reveals a wrong dtype of the right width.
Infos are compared only under `columns`, and only if two runs give the same ones. `contain_errors`
has no rule, since the check cannot make an env raise. STEPWIRE_TOKEN is empty except under `token`.
"""
