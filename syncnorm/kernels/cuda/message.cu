// Work on a message that the host does not wait for. message.py explains the arguments.

struct Verdicts {
    i64 culprit, completed;
};

// One thread: a healthy message takes a few loads and stores, and a bad one ends the job.
extern "C" __global__ void check_message(const Check call) {
    double* message = pointer<double>(call.message);
    i64* failed = pointer<i64>(call.failed);
    volatile Verdicts* verdicts = pointer<Verdicts>(call.verdicts);
    const double own[] = {call.first, call.second, call.third, call.fourth};
    constexpr int HEADER = sizeof own / sizeof *own;

    const bool failed_before = *failed;
    bool matches = true;
#pragma unroll
    for (int i = 0; i < HEADER; ++i) matches &= message[i] == call.ranks * own[i];
#pragma unroll
    for (int i = 0; i < HEADER; ++i) message[i] = own[i];

    if (!matches && !failed_before) {
        *failed = true;
        verdicts->culprit = call.serial;
        __threadfence_system();  // the host must not see this exchange completed, and healthy
    }
    if (!matches || failed_before)
        for (i64 i = HEADER; i < call.length; ++i) message[i] = __longlong_as_double(0x7ff8ll << 48);
    if (call.count) verdicts->completed = call.count;
}
