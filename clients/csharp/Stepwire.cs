// The C library for C#. Each function is the one of the same name in stepwire.h.
// Copy this file into your project.

using System;
using System.Runtime.InteropServices;
using static System.Runtime.InteropServices.UnmanagedType;

namespace Stepwire
{
    public enum Status { Ok, Error, Idle, Task }
    public enum Role { Observation, Action }
    public enum Dtype { Float32, Float64, Int8, Int16, Int32, Int64, UInt8, UInt16, UInt32, UInt64, Bool }
    public enum Kind { Reset, Step, Render, Save, Restore }

    // It has the poll-and-reply form, which suits an engine's loop and needs no callbacks.
    public static class Native
    {
        const string Library = "stepwire";

        [DllImport(Library)] public static extern IntPtr stepwire_create();
        [DllImport(Library)] public static extern void stepwire_destroy(IntPtr client);
        [DllImport(Library)] public static extern IntPtr stepwire_error(IntPtr client);

        [DllImport(Library)] public static extern Status stepwire_set_address(IntPtr client, [MarshalAs(LPUTF8Str)] string address);
        [DllImport(Library)] public static extern Status stepwire_set_token(IntPtr client, [MarshalAs(LPUTF8Str)] string token);
        [DllImport(Library)] public static extern Status stepwire_set_insecure(IntPtr client, int insecure);
        [DllImport(Library)] public static extern Status stepwire_set_num_envs(IntPtr client, int numEnvs);
        [DllImport(Library)] public static extern Status stepwire_set_first_slot(IntPtr client, int firstSlot);
        [DllImport(Library)] public static extern Status stepwire_set_name(IntPtr client, [MarshalAs(LPUTF8Str)] string name);
        [DllImport(Library)] public static extern Status stepwire_set_timeouts(IntPtr client, double connect, double reconnect);
        [DllImport(Library)] public static extern Status stepwire_set_keepalive(IntPtr client, double seconds);
        [DllImport(Library)] public static extern Status stepwire_enable_render(IntPtr client, int framesPerSecond);
        [DllImport(Library)] public static extern Status stepwire_enable_replay(IntPtr client);
        [DllImport(Library)] public static extern int stepwire_num_envs(IntPtr client);

        [DllImport(Library)] public static extern Status stepwire_box(IntPtr client, Role role, [MarshalAs(LPUTF8Str)] string key, Dtype dtype, int ndim, int[] shape, double low, double high);
        [DllImport(Library)] public static extern Status stepwire_box_with_bounds(IntPtr client, Role role, [MarshalAs(LPUTF8Str)] string key, Dtype dtype, int ndim, int[] shape, double[] low, double[] high);
        [DllImport(Library)] public static extern Status stepwire_image(IntPtr client, [MarshalAs(LPUTF8Str)] string key, int height, int width, int channels);
        [DllImport(Library)] public static extern Status stepwire_discrete(IntPtr client, Role role, [MarshalAs(LPUTF8Str)] string key, int n);
        [DllImport(Library)] public static extern Status stepwire_multi_discrete(IntPtr client, Role role, [MarshalAs(LPUTF8Str)] string key, int count, int[] n);
        [DllImport(Library)] public static extern Status stepwire_multi_binary(IntPtr client, Role role, [MarshalAs(LPUTF8Str)] string key, int count);

        [DllImport(Library)] public static extern Status stepwire_poll(IntPtr client, double timeout, out IntPtr task);
        [DllImport(Library)] public static extern Status stepwire_reply(IntPtr task);

        [DllImport(Library)] public static extern Kind stepwire_task_kind(IntPtr task);
        [DllImport(Library)] public static extern int stepwire_env(IntPtr task);
        [DllImport(Library)] public static extern void stepwire_fail(IntPtr task, [MarshalAs(LPUTF8Str)] string message);
        [DllImport(Library)] public static extern bool stepwire_seed(IntPtr task, ref ulong seed);
        [DllImport(Library)] public static extern int stepwire_option_numbers(IntPtr task, [MarshalAs(LPUTF8Str)] string key, [Out] double[] numbers, int capacity);
        [DllImport(Library)] public static extern IntPtr stepwire_option_text(IntPtr task, [MarshalAs(LPUTF8Str)] string key);
        [DllImport(Library)] public static extern IntPtr stepwire_action(IntPtr task, [MarshalAs(LPUTF8Str)] string key);
        [DllImport(Library)] public static extern void stepwire_outcome(IntPtr task, double reward, bool terminated, bool truncated);
        [DllImport(Library)] public static extern IntPtr stepwire_observation(IntPtr task, [MarshalAs(LPUTF8Str)] string key);
        [DllImport(Library)] public static extern void stepwire_info_bool(IntPtr task, [MarshalAs(LPUTF8Str)] string key, bool value);
        [DllImport(Library)] public static extern void stepwire_info_int(IntPtr task, [MarshalAs(LPUTF8Str)] string key, long value);
        [DllImport(Library)] public static extern void stepwire_info_float(IntPtr task, [MarshalAs(LPUTF8Str)] string key, double value);
        [DllImport(Library)] public static extern void stepwire_info_text(IntPtr task, [MarshalAs(LPUTF8Str)] string key, [MarshalAs(LPUTF8Str)] string value);
        [DllImport(Library)] public static extern void stepwire_info_array(IntPtr task, [MarshalAs(LPUTF8Str)] string key, Dtype dtype, int ndim, int[] shape, IntPtr data);
        [DllImport(Library)] public static extern IntPtr stepwire_frame(IntPtr task, int height, int width);
        [DllImport(Library)] public static extern void stepwire_save(IntPtr task, byte[] data, UIntPtr size);
        [DllImport(Library)] public static extern UIntPtr stepwire_saved_size(IntPtr task);
        [DllImport(Library)] public static extern bool stepwire_saved(IntPtr task, [Out] byte[] data, UIntPtr size);
    }
}
