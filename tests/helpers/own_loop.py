"""Serves Gymnasium envs through `stepwire.Client`, as a simulator with its own loop would.

As a program: python -m tests.helpers.own_loop ENV NUM_ENVS
"""

import sys

import gymnasium

import stepwire


def client_of(envs, *arguments, **options):
    def restore(env, state):
        envs[env].unwrapped.np_random.bit_generator.state = state

    usual = {
        "targets": envs,
        "save_state": lambda env: envs[env].unwrapped.np_random.bit_generator.state,
        "restore_state": restore,
    }
    spaces = envs[0].observation_space, envs[0].action_space
    return stepwire.Client(*spaces, len(envs), *arguments, **usual | options)


def results_of(envs, request):
    def attempt(method, *arguments, **named):
        try:
            return method(*arguments, **named)
        except Exception as error:
            return error

    results = {env: attempt(envs[env].reset, **given) for env, given in request.resets.items()}
    return results | {env: attempt(envs[env].step, a) for env, a in request.actions.items()}


def serve(factories, timeout=0.003, **options):
    envs = [make() for make in factories]
    with client_of(envs, **options) as client:
        while client.running:
            if request := client.poll(timeout):
                client.reply(results_of(envs, request))


if __name__ == "__main__":
    serve([lambda: gymnasium.make(sys.argv[1])] * int(sys.argv[2]), timeout=None)
