// Serves a corridor, in which the agent starts anywhere and must walk to the right end.
//
//     mcs Corridor.cs Stepwire.cs && LD_LIBRARY_PATH=../c/build mono Corridor.exe

using System;
using System.Runtime.InteropServices;
using Stepwire;
using static Stepwire.Native;

class Corridor
{
    const int Length = 10, MostSteps = 30;

    ulong generator;
    int position, steps;

    void Reset(IntPtr task)
    {
        stepwire_seed(task, ref generator);
        generator = generator * 6364136223846793005 + 1442695040888963407;
        position = (int)(generator >> 40) % (Length - 1);
        steps = 0;
        Observe(task);
    }

    void Step(IntPtr task)
    {
        bool right = Marshal.ReadInt64(stepwire_action(task, null)) == 1;
        position = Math.Max(0, Math.Min(position + (right ? 1 : -1), Length - 1));
        bool arrived = position == Length - 1;
        stepwire_outcome(task, arrived ? 1 : 0, arrived, ++steps >= MostSteps);
        stepwire_info_int(task, "steps", steps);
        Observe(task);
    }

    void Observe(IntPtr task) =>
        Marshal.Copy(new float[] { position }, 0, stepwire_observation(task, "position"), 1);

    void Run(IntPtr task)
    {
        byte[] state = BitConverter.GetBytes(generator);
        switch (stepwire_task_kind(task))
        {
            case Kind.Reset: Reset(task); break;
            case Kind.Step: Step(task); break;
            case Kind.Save: stepwire_save(task, state, (UIntPtr)state.Length); break;
            case Kind.Restore:
                stepwire_saved(task, state, (UIntPtr)state.Length);
                generator = BitConverter.ToUInt64(state, 0);
                break;
        }
    }

    static int Main()
    {
        IntPtr client = stepwire_create(), task;
        stepwire_box(client, Role.Observation, "position", Dtype.Float32, 1, new[] { 1 }, 0, Length - 1);
        stepwire_discrete(client, Role.Action, null, 2);
        stepwire_enable_replay(client);
        var envs = new Corridor[stepwire_num_envs(client)];
        for (int env = 0; env < envs.Length; ++env) envs[env] = new Corridor { generator = (ulong)env };

        Status status;
        while ((status = stepwire_poll(client, -1, out task)) == Status.Task)
        {
            try { envs[stepwire_env(task)].Run(task); }
            catch (Exception error) { stepwire_fail(task, error.ToString()); }
            stepwire_reply(task);
        }
        stepwire_destroy(client);
        return (int)status;
    }
}
