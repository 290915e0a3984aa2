CFLAGS ?= -O2 -Wall -Wextra

sample_order.so: sample_order.c
	$(CC) $(CFLAGS) -shared -fPIC -o $@ $<
