/* Rank 0's connections, with the test at their other ends. */
#include <sys/socket.h>
#include <unistd.h>

#include "runtime/ranks/peers.h"
#include "support/harness.h"

enum { OTHERS = 2, HEARTBEAT_BYTES = 16 };

/* Rank 0 tells the others to end one by one, and the first may have gone before the second has been told. */
START_TEST(a_rank_that_has_gone_is_a_failure_unless_the_ranks_are_ending) {
    int own[OTHERS], theirs[OTHERS];
    for (int i = 0; i < OTHERS; i++) {
        int pair[2];
        ck_assert_int_eq(socketpair(AF_UNIX, SOCK_STREAM, 0, pair), 0);
        own[i] = pair[0], theirs[i] = pair[1];
    }
    sluice_error err;
    peer_set peers = {.is_ending = _i};
    peers_open(&peers, own, OTHERS, 60);
    close(theirs[0]);
    ASSERT_OK(peers_watch(&peers, &err));

    /* The watcher has looked at the first connection by the time that it writes its second frame. */
    char two_frames[2 * HEARTBEAT_BYTES];
    ck_assert_int_eq(recv(theirs[1], two_frames, sizeof two_frames, MSG_WAITALL), sizeof two_frames);
    if (_i)
        ASSERT_OK(peers_status(&peers, &err));
    else
        ASSERT_FAILS(peers_status(&peers, &err), SLUICE_E_DEVICE, "has died");
    peers_close(&peers);
    close(theirs[1]);
}
END_TEST

Suite *test_suite(void) {
    Suite *suite = suite_create("peers");
    TCase *cases = tcase_create("peers");
    tcase_add_loop_test(cases, a_rank_that_has_gone_is_a_failure_unless_the_ranks_are_ending, 0, 2);
    suite_add_tcase(suite, cases);
    return suite;
}
