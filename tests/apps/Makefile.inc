check_PROGRAMS += tests/ab_feed
tests_ab_feed_CPPFLAGS = $(TEST_CPPFLAGS)
tests_ab_feed_SOURCES = tests/apps/programs/ab_feed.c
tests_ab_feed_LDADD = tests/libharness.a
